apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
spec:
  template:
    spec:
      containers:
        - name: router
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: strictserve, key: vllm-key}
