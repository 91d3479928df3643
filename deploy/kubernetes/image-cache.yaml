apiVersion: apps/v1
kind: StatefulSet
metadata: { name: image-cache, labels: { offshoot/role: service } }
spec:
  replicas: 2
  serviceName: image-cache
  podManagementPolicy: Parallel
  selector: { matchLabels: { app: image-cache } }
  template:
    metadata: { labels: { app: image-cache } }
    spec:
      containers:
        - name: service
          args: [node, dist/image-cache.js]
          envFrom:
            - secretRef: { name: image-cache-env }
            - secretRef: { name: store-env }
            - configMapRef: { name: settings }
          env: [{ name: OFFSHOOT_IMAGE_CACHE_DIR, value: /data }]
          resources: { requests: { cpu: '1', memory: 2Gi } }
          # bubblewrap confines the tools that convert images, with namespaces and mounts that the
          # default profiles forbid.
          securityContext:
            runAsUser: 0
            capabilities: { drop: [ALL], add: [SYS_ADMIN, NET_ADMIN, SETFCAP, DAC_OVERRIDE] }
            seccompProfile: { type: Unconfined }
            appArmorProfile: { type: Unconfined }
          volumeMounts:
            - { name: files, mountPath: /etc/offshoot/image-cache, readOnly: true }
            - { name: data, mountPath: /data }
      volumes: [{ name: files, secret: { secretName: image-cache-files, defaultMode: 0440 } }]
  volumeClaimTemplates:
    # A cache of 20 GiB, one project's uploads, and room to convert images.
    - metadata: { name: data }
      spec: { accessModes: [ReadWriteOnce], resources: { requests: { storage: 150Gi } } }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: image-cache }
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector: { matchLabels: { app: image-cache } }
