apiVersion: v1
kind: Namespace
metadata:
  name: latency-budget
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
