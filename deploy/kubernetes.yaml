# Two replicas in RL mode, each on one GPU. They need:
#   - the image, pushed where the cluster can pull it, and named below
#   - a claim `lockstep-model` that holds a checkpoint and that several nodes can mount
#   - kubectl create secret generic lockstep-api-key --from-file=api-key --from-file=admin-key
apiVersion: v1
kind: Service
metadata:
  name: lockstep
  labels:
    app.kubernetes.io/name: lockstep
spec:
  # Headless: DNS lists the ready pods and the client balances its calls over them. A cluster IP
  # balances connections, and gRPC sends every call down one.
  clusterIP: None
  selector:
    app.kubernetes.io/name: lockstep
  ports:
    - { name: grpc, port: 50051, targetPort: grpc }
    - { name: http, port: 8080, targetPort: http }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lockstep
  labels:
    app.kubernetes.io/name: lockstep
spec:
  replicas: 2
  progressDeadlineSeconds: 2400 # above what the startup probe allows
  strategy:
    type: RollingUpdate
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 } # a surge would wait for a spare GPU
  selector:
    matchLabels:
      app.kubernetes.io/name: lockstep
  template:
    metadata:
      labels:
        app.kubernetes.io/name: lockstep
    spec:
      # If a service named lockstep had a cluster IP, its link would replace the image's LOCKSTEP_PORT.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The preStop pause, the drain, then up to 5 s to close connections.
      terminationGracePeriodSeconds: 80
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: lockstepd
          image: lockstep:cuda
          env:
            - { name: FD_ENABLE_RL, value: "1" }
            # auto would take the CPU, whose bits differ, if it saw no GPU.
            - { name: LOCKSTEP_DEVICE, value: cuda }
            - { name: LOCKSTEP_DRAIN_SECONDS, value: "60" }
            - { name: LOCKSTEP_API_KEY_FILE, value: /etc/lockstep/api-key }
            - { name: LOCKSTEP_ADMIN_KEY_FILE, value: /etc/lockstep/admin-key }
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: http, containerPort: 8080 }
          resources:
            requests: { cpu: "2", memory: 8Gi }
            limits: { nvidia.com/gpu: 1 }
          # With TLS, add `scheme: HTTPS` to all three probes.
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 4
            failureThreshold: 360 # 30 minutes to load
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 4
          # Not /health, which is 503 during a drain: a restart then would cut requests short.
          livenessProbe:
            httpGet: { path: /metrics, port: http }
            periodSeconds: 20
            timeoutSeconds: 10
          lifecycle:
            preStop: # lets the pod leave the service before it starts to refuse calls
              exec: { command: [sleep, "5"] }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: model, mountPath: /model, readOnly: true }
            - { name: api-key, mountPath: /etc/lockstep, readOnly: true }
      volumes:
        - name: model
          persistentVolumeClaim: { claimName: lockstep-model, readOnly: true }
        - name: api-key
          secret: { secretName: lockstep-api-key, defaultMode: 0440 }
