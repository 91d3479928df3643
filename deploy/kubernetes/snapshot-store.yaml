apiVersion: apps/v1
kind: Deployment
metadata: { name: snapshot-store, labels: { offshoot/role: service } }
spec:
  replicas: 2
  selector: { matchLabels: { app: snapshot-store } }
  template:
    metadata: { labels: { app: snapshot-store } }
    spec:
      containers:
        - name: service
          args: [node, dist/snapshot-store.js]
          envFrom:
            - secretRef: { name: snapshot-store-env }
            - secretRef: { name: store-env }
            - configMapRef: { name: settings }
          resources: { requests: { cpu: 500m, memory: 512Mi } }
          volumeMounts: [{ name: files, mountPath: /etc/offshoot/snapshot-store, readOnly: true }]
      volumes: [{ name: files, secret: { secretName: snapshot-store-files, defaultMode: 0440 } }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: snapshot-store }
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector: { matchLabels: { app: snapshot-store } }
