apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
spec:
  template:
    spec:
      containers:
        - name: router
          # Keep `threads` in models.yaml equal to the cores asked for here.
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {memory: 8Gi}
      volumes:
        # A claim for each pod, since few clusters can mount one disk on several nodes.
        - name: data
          emptyDir: null
          ephemeral:
            volumeClaimTemplate:
              spec:
                accessModes: [ReadWriteOnce]
                resources:
                  requests: {storage: 20Gi}
