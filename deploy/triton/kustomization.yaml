# The two small models fit in a ConfigMap. Models with weights need a volume.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: triton-models
    files:
      - intent.pbtxt=models/intent/config.pbtxt
      - intent.py=models/intent/1/model.py
      - safety.pbtxt=models/safety/config.pbtxt
      - safety.py=models/safety/1/model.py
