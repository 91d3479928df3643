# What all six services have in common.
apiVersion: apps/v1
kind: Deployment
metadata: { name: any }
spec:
  template:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: service
          image: offshoot
          imagePullPolicy: IfNotPresent
          command: [tini, --, sh, /scripts/in-pod.sh]
          env:
            - { name: POD_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
            - { name: POD_NAMESPACE, valueFrom: { fieldRef: { fieldPath: metadata.namespace } } }
          ports: [{ name: https, containerPort: 7700 }]
          readinessProbe:
            httpGet: { scheme: HTTPS, port: https, path: /readyz }
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts: [{ name: scripts, mountPath: /scripts, readOnly: true }]
      volumes: [{ name: scripts, configMap: { name: scripts } }]
