apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: vllm}
  strategy: {type: Recreate} # a rolling update would wait for a spare GPU
  template:
    metadata:
      # Where pod labels become target labels, `upstream` gives this server's alert its stage's owner.
      labels: {app.kubernetes.io/name: vllm, upstream: llm}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      priorityClassName: latency-interactive
      automountServiceAccountToken: false
      enableServiceLinks: false # the Service below would set VLLM_PORT, which vLLM reads as its own setting
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        runAsNonRoot: true
        runAsUser: 2000
        runAsGroup: 0
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.32.0
          args:
            - Qwen/Qwen2.5-7B-Instruct
            - --max-model-len=8192
            - --max-num-seqs=32 # fewer sequences a step make every token sooner
            - --enable-chunked-prefill
            - --max-num-batched-tokens=2048 # so a long prompt does not stall the answers under way
            - --enable-prefix-caching
            - --scheduling-policy=priority # a request's `priority`: lower goes first
            - --gpu-memory-utilization=0.92 # the GPU is its own, so the KV cache may have the rest
          env:
            - {name: HOME, value: /home/vllm}
            - {name: USER, value: vllm}
            - {name: HF_HOME, value: /home/vllm/huggingface}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "4", memory: 24Gi}
            limits: {memory: 48Gi, nvidia.com/gpu: 1}
          volumeMounts:
            - {name: home, mountPath: /home/vllm}
            - {name: shared-memory, mountPath: /dev/shm}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - {name: home, emptyDir: {}} # a claim here saves downloading the model at each start
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  selector: {app.kubernetes.io/name: vllm}
  ports:
    - {name: http, port: 8000, targetPort: http}
