# An application with a gateway of its own in each pod, at http://127.0.0.1:8700.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: latency-budget
resources: [application.yaml]
patches:
  - path: gateway.yaml
configMapGenerator:
  # Under a fixed name, an edit reaches the running gateways. Without the option, it replaces the pods one by one.
  - {name: application-plan, files: [plan.yaml], options: {disableNameSuffixHash: true}}
images:
  - {name: latency-budget-gateway, newTag: 0.1.0} # add newName: your registry's name for it
