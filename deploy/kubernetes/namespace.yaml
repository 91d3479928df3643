apiVersion: v1
kind: Namespace
metadata:
  name: offshoot
  labels:
    # For vm-host and image-cache. The other pods meet the standard `restricted`.
    pod-security.kubernetes.io/enforce: privileged
