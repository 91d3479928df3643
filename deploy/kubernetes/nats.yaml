# The configuration from `cluster init` names these three servers.
apiVersion: apps/v1
kind: StatefulSet
metadata: { name: nats }
spec:
  replicas: 3
  serviceName: nats
  podManagementPolicy: Parallel
  selector: { matchLabels: { app: nats } }
  template:
    metadata: { labels: { app: nats } }
    spec:
      automountServiceAccountToken: false
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: { matchLabels: { app: nats } }
      containers:
        - name: service
          image: nats:2.11-alpine
          command: [nats-server, -c, /etc/offshoot/nats/server.conf, -m, '8222']
          env: [{ name: NATS_SERVER_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }]
          # So that the next server is replaced only when this one's streams have caught up.
          readinessProbe: { httpGet: { port: 8222, path: /healthz }, timeoutSeconds: 5 }
          resources: { requests: { cpu: 250m, memory: 512Mi } }
          workingDir: /data
          volumeMounts:
            - { name: files, mountPath: /etc/offshoot/nats, readOnly: true }
            - { name: data, mountPath: /data }
      volumes: [{ name: files, secret: { secretName: nats-files, defaultMode: 0440 } }]
  volumeClaimTemplates:
    - metadata: { name: data }
      spec: { accessModes: [ReadWriteOnce], resources: { requests: { storage: 20Gi } } }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: nats }
spec:
  maxUnavailable: 1
  selector: { matchLabels: { app: nats } }
---
apiVersion: v1
kind: Service
metadata: { name: nats }
spec:
  clusterIP: None
  # The servers must find each other to become ready.
  publishNotReadyAddresses: true
  selector: { app: nats }
  ports: [{ name: clients, port: 4222 }, { name: routes, port: 6222 }]
