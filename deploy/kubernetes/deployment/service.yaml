apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  selector: {app.kubernetes.io/name: gateway}
  # Each gateway keeps its own runs, so all calls from one application pod must reach the same one.
  sessionAffinity: ClientIP
  ports:
    - {name: http, port: 8700, targetPort: http}
