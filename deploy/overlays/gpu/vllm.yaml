# A StatefulSet, so that each replica keeps its weights and compiled kernels across restarts.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: vllm
spec:
  serviceName: vllm
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: vllm}
  template:
    metadata:
      labels: {app.kubernetes.io/name: vllm}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # or a Service named vllm could set VLLM_PORT, which vLLM reads as its own option
      terminationGracePeriodSeconds: 650
      securityContext:
        runAsNonRoot: true
        runAsUser: 2000 # the image's own `vllm` user
        runAsGroup: 0
        fsGroup: 0
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.32.0
          command: [vllm, serve]
          args:
            - HuggingFaceTB/SmolLM2-1.7B-Instruct
            - --port=8000
            - --max-model-len=auto # the model's own context, or as much of it as the GPU has room for
            - --tensor-parallel-size=1 # times the next, this must equal nvidia.com/gpu below
            - --pipeline-parallel-size=1
            - '--structured-outputs-config={"backend": "xgrammar"}'
            - --generation-config=vllm
            - --enable-prompt-tokens-details
            - --disable-uvicorn-access-log
            - --shutdown-timeout=600
          env:
            - {name: HOME, value: /home/vllm}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
            - {name: DO_NOT_TRACK, value: "1"}
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: strictserve, key: vllm-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: strictserve, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # Routers learn that this pod is leaving from DNS, which a cluster may cache for 30 seconds.
            preStop:
              sleep: {seconds: 35}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /home/vllm/.cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
  volumeClaimTemplates:
    - metadata:
        name: models
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
# Headless: the name resolves to every ready pod, and the routers choose among them.
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: vllm}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# The metric must be served to Kubernetes by an adapter, such as prometheus-adapter. Until it is, two replicas run.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: vllm
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: vllm}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: "vllm:num_requests_running"}
        target: {type: AverageValue, averageValue: "64"}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 900 # a replica takes minutes to bring back
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: vllm
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: vllm}
