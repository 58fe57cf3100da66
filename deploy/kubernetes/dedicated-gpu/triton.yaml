# On a GPU shared with an LLM, a classifier that needs 10 ms waits behind every long prefill. So it gets its own.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: triton}
  strategy: {type: Recreate} # a rolling update would wait for a spare GPU
  template:
    metadata:
      labels: {app.kubernetes.io/name: triton}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8002"}
    spec:
      priorityClassName: latency-critical # with one GPU left, it goes here and not to vLLM
      automountServiceAccountToken: false
      enableServiceLinks: false
      affinity:
        nodeAffinity: # on these nodes, one nvidia.com/gpu is only a share of a GPU
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: nvidia.com/gpu.sharing-strategy, operator: NotIn, values: [time-slicing, mps]}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: triton
          image: nvcr.io/nvidia/tritonserver:26.10-py3
          # Batching, priority levels and queue limits are in each model's config.pbtxt.
          args: [tritonserver, --model-repository=/repository/models, --allow-grpc=false]
          ports:
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 8002}
          startupProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 8Gi, nvidia.com/gpu: 1} # or a MIG slice, such as nvidia.com/mig-1g.10gb
          volumeMounts:
            - {name: models, mountPath: /repository, readOnly: true}
            - {name: shared-memory, mountPath: /dev/shm}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
        - name: models
          configMap:
            name: triton-models
            items:
              - {key: intent.pbtxt, path: models/intent/config.pbtxt}
              - {key: intent.py, path: models/intent/1/model.py}
              - {key: safety.pbtxt, path: models/safety/config.pbtxt}
              - {key: safety.py, path: models/safety/1/model.py}
---
apiVersion: v1
kind: Service
metadata:
  name: triton
spec:
  selector: {app.kubernetes.io/name: triton}
  ports:
    - {name: http, port: 8000, targetPort: http}
