# What the services that run as replicas have in common: all but vm-host.
apiVersion: apps/v1
kind: Deployment
metadata: { name: any }
spec:
  template:
    spec:
      terminationGracePeriodSeconds: 40
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: { matchLabels: { app.kubernetes.io/part-of: offshoot } }
          matchLabelKeys: [app]
      containers:
        - name: service
          # It answers while the service waits for NATS or Redis, so an outage restarts nothing.
          livenessProbe:
            httpGet: { scheme: HTTPS, port: https, path: /healthz }
            timeoutSeconds: 10
            failureThreshold: 6
