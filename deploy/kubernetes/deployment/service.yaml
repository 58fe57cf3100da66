apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  selector: {app.kubernetes.io/name: gateway}
  # With no store, each gateway keeps its own runs, so all of an application pod's calls must reach the same one.
  sessionAffinity: ClientIP
  ports:
    - {name: http, port: 8700, targetPort: http}
