apiVersion: v1
kind: Namespace
metadata:
  name: strictserve
  labels:
    pod-security.kubernetes.io/enforce: restricted
