apiVersion: apps/v1
kind: Deployment
metadata: { name: metering, labels: { offshoot/role: service } }
spec:
  replicas: 2
  selector: { matchLabels: { app: metering } }
  template:
    metadata: { labels: { app: metering } }
    spec:
      containers:
        - name: service
          args: [node, dist/metering.js]
          envFrom:
            - secretRef: { name: metering-env }
            - configMapRef: { name: settings }
          resources: { requests: { cpu: 100m, memory: 128Mi } }
          volumeMounts: [{ name: files, mountPath: /etc/offshoot/metering, readOnly: true }]
      volumes: [{ name: files, secret: { secretName: metering-files, defaultMode: 0440 } }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: metering }
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector: { matchLabels: { app: metering } }
