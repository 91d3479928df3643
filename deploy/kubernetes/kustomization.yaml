# The Secrets come from `offshoot cluster init --kubernetes offshoot`. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: offshoot
labels:
  - pairs: { app.kubernetes.io/part-of: offshoot }
    includeTemplates: true
resources:
  - namespace.yaml
  - network.yaml
  - nats.yaml
  - redis.yaml
  - gateway.yaml
  - scheduler.yaml
  - snapshot-store.yaml
  - image-cache.yaml
  - metering.yaml
  - vm-host.yaml
patches:
  - path: patches/service.yaml
    target: { labelSelector: 'offshoot/role in (service, node)' }
  - path: patches/replica.yaml
    target: { labelSelector: offshoot/role=service }
  - path: patches/unprivileged.yaml
    target:
      kind: Deployment|StatefulSet
      name: gateway|scheduler|snapshot-store|metering|nats|redis
configMapGenerator:
  # Every service reads these. An overlay adds its own with `behavior: merge`.
  - name: settings
    literals: [OFFSHOOT_PORT=7700]
  - name: scripts
    files: [in-pod.sh]
