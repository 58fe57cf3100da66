# Replace this with your own application. gateway.yaml adds the sidecar to it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: application
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: application}
  template:
    metadata:
      labels: {app.kubernetes.io/name: application}
    spec:
      priorityClassName: latency-interactive
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: application
          image: registry.example.com/application:1.0.0
          env:
            - {name: OPENAI_BASE_URL, value: "http://127.0.0.1:8700/chat/generation/v1"}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
