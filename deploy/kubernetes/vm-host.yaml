# One node on each machine with the label offshoot/node=true. Its id is the machine's name.
apiVersion: apps/v1
kind: DaemonSet
metadata: { name: vm-host, labels: { offshoot/role: node } }
spec:
  # Guests do not outlive their pod, so an operator drains each node and then deletes its pod.
  updateStrategy: { type: OnDelete }
  selector: { matchLabels: { app: vm-host } }
  template:
    metadata: { labels: { app: vm-host } }
    spec:
      nodeSelector: { offshoot/node: 'true', kubernetes.io/arch: amd64 }
      # Kubernetes does not count the guests' memory, so taint these machines against other pods.
      tolerations: [{ key: offshoot/node, operator: Exists }]
      priorityClassName: offshoot-node
      # SIGTERM has it pause every guest, and then upload for up to 60 s.
      terminationGracePeriodSeconds: 600
      containers:
        # No liveness probe: a restart of the container would kill the guests. The script restarts
        # vm-host alone, which adopts them.
        - name: service
          args: [deploy/docker/run-node.sh]
          envFrom:
            - secretRef: { name: vm-host-env }
            - configMapRef: { name: settings }
          env:
            - { name: NODE_NAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
            - { name: OFFSHOOT_NODE_DIR, value: /data }
            # Without KVM it says what is missing, and does not fall back on emulation.
            - { name: OFFSHOOT_VMM, value: firecracker }
          resources: { requests: { cpu: '1', memory: 2Gi } }
          # KVM, ublk, mounts, and a cgroup and a uid for each VM.
          securityContext: { privileged: true, runAsUser: 0 }
          volumeMounts:
            - { name: files, mountPath: /etc/offshoot/vm-host, readOnly: true }
            - { name: data, mountPath: /data }
            # ublk's devices appear while it runs.
            - { name: dev, mountPath: /dev }
          # By default this file is under /dev, which is the machine's here.
          terminationMessagePath: /run/termination-log
      volumes:
        - { name: files, secret: { secretName: vm-host-files, defaultMode: 0400 } }
        - { name: data, hostPath: { path: /var/lib/offshoot-node, type: DirectoryOrCreate } }
        - { name: dev, hostPath: { path: /dev, type: Directory } }
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: { name: offshoot-node }
description: A pod that holds running sandboxes is among the last to be evicted.
value: 1000000000
