# Nothing comes in that another policy does not allow. Out go only DNS and HTTPS, for the model hub.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: default
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
  egress:
    - ports:
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
        - {protocol: TCP, port: 443}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: clients-to-router
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: router}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
