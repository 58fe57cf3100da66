# The shared gateways, with Triton's classifiers on one GPU and vLLM on another.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: latency-budget
resources: [../deployment, ../../triton, triton.yaml, vllm.yaml]
configMapGenerator:
  - {name: gateway-plan, behavior: replace, files: [plan.yaml]}
