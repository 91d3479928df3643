apiVersion: apps/v1
kind: Deployment
metadata: { name: gateway, labels: { offshoot/role: service } }
spec:
  replicas: 2
  selector: { matchLabels: { app: gateway } }
  template:
    metadata: { labels: { app: gateway } }
    spec:
      containers:
        - name: service
          args: [node, dist/gateway.js]
          envFrom:
            - secretRef: { name: gateway-env }
            - configMapRef: { name: settings }
          resources: { requests: { cpu: 500m, memory: 256Mi } }
          # The Service needs a moment to stop sending it connections.
          lifecycle: { preStop: { exec: { command: [sleep, '5'] } } }
          volumeMounts: [{ name: files, mountPath: /etc/offshoot/gateway, readOnly: true }]
      volumes: [{ name: files, secret: { secretName: gateway-files, defaultMode: 0440 } }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: gateway }
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector: { matchLabels: { app: gateway } }
---
apiVersion: v1
kind: Service
metadata: { name: gateway }
spec:
  selector: { app: gateway }
  ports: [{ name: https, port: 7700 }, { name: guests, port: 7710 }]
