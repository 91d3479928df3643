apiVersion: apps/v1
kind: Deployment
metadata: { name: scheduler, labels: { offshoot/role: service } }
spec:
  replicas: 2
  selector: { matchLabels: { app: scheduler } }
  template:
    metadata: { labels: { app: scheduler } }
    spec:
      containers:
        - name: service
          args: [node, dist/scheduler.js]
          envFrom:
            - secretRef: { name: scheduler-env }
            - configMapRef: { name: settings }
          resources: { requests: { cpu: 250m, memory: 256Mi } }
          volumeMounts: [{ name: files, mountPath: /etc/offshoot/scheduler, readOnly: true }]
      volumes: [{ name: files, secret: { secretName: scheduler-files, defaultMode: 0440 } }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: scheduler }
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector: { matchLabels: { app: scheduler } }
