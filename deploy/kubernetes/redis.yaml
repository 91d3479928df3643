# One server, which syncs before it acknowledges. Failing over to a replica could lose a write.
apiVersion: apps/v1
kind: StatefulSet
metadata: { name: redis }
spec:
  replicas: 1
  serviceName: redis
  selector: { matchLabels: { app: redis } }
  template:
    metadata: { labels: { app: redis } }
    spec:
      automountServiceAccountToken: false
      containers:
        - name: service
          image: redis:7.4-alpine
          command: [redis-server, /etc/offshoot/redis/server.conf]
          readinessProbe:
            exec:
              command:
                - sh
                - -c
                - >-
                  REDISCLI_AUTH=`sed -n 's/^requirepass //p' /etc/offshoot/redis/server.conf`
                  redis-cli --tls --cacert /etc/offshoot/redis/ca.crt ping | grep -q PONG
            periodSeconds: 5
            timeoutSeconds: 5
          resources: { requests: { cpu: 250m, memory: 1Gi } }
          workingDir: /data
          volumeMounts:
            - { name: files, mountPath: /etc/offshoot/redis, readOnly: true }
            - { name: data, mountPath: /data }
      volumes: [{ name: files, secret: { secretName: redis-files, defaultMode: 0440 } }]
  volumeClaimTemplates:
    - metadata: { name: data }
      spec: { accessModes: [ReadWriteOnce], resources: { requests: { storage: 20Gi } } }
---
apiVersion: v1
kind: Service
metadata: { name: redis }
spec:
  selector: { app: redis }
  ports: [{ name: rediss, port: 6379 }]
