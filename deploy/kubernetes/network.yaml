# Outside the namespace, only the gateway and NATS's port for clients are in reach.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: inside }
spec:
  podSelector: {}
  ingress:
    - from: [{ podSelector: {} }]
      ports: [{ port: 7700 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: gateway }
spec:
  podSelector: { matchLabels: { app: gateway } }
  ingress:
    - ports: [{ port: 7700 }, { port: 7710 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: nats }
spec:
  podSelector: { matchLabels: { app: nats } }
  ingress:
    - ports: [{ port: 4222 }]
    - from: [{ podSelector: { matchLabels: { app: nats } } }]
      ports: [{ port: 6222 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: redis }
spec:
  podSelector: { matchLabels: { app: redis } }
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {
                  key: app,
                  operator: In,
                  values: [gateway, scheduler, snapshot-store, image-cache],
                }
      ports: [{ port: 6379 }]
