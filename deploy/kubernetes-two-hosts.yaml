# One model over two hosts of eight GPUs, in RL mode. It needs what kubernetes.yaml does.
apiVersion: v1
kind: Service
metadata:
  name: lockstep-group # for clients: only the first pod serves the API
spec:
  selector:
    statefulset.kubernetes.io/pod-name: lockstep-ranks-0
  ports:
    - { name: grpc, port: 50051, targetPort: grpc }
    - { name: http, port: 8080, targetPort: http }
---
apiVersion: v1
kind: Service
metadata:
  name: lockstep-ranks # gives each pod a name
spec:
  clusterIP: None
  publishNotReadyAddresses: true # they meet before they load
  selector:
    app.kubernetes.io/name: lockstep-ranks
---
# The ranks' traffic is unauthenticated, so others may reach the API alone.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lockstep-ranks
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: lockstep-ranks
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: lockstep-ranks
        - podSelector: # a trainer that sends its updates over NCCL
            matchLabels:
              app.kubernetes.io/name: lockstep-trainer
    - ports: [{ port: grpc }, { port: http }]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: lockstep-ranks
spec:
  serviceName: lockstep-ranks
  replicas: 2
  podManagementPolicy: Parallel # each waits for the other
  updateStrategy: { type: OnDelete } # two builds refuse each other, so delete both pods at once
  selector:
    matchLabels:
      app.kubernetes.io/name: lockstep-ranks
  template:
    metadata:
      labels:
        app.kubernetes.io/name: lockstep-ranks
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 80
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        # There are no probes, as the second pod has no port. Any failure ends both, and they start
        # again. Clients get UNAVAILABLE until then.
        - name: lockstepd
          image: lockstep:cuda # built with NVIDIA's `runtime` image, which has NCCL
          env:
            - { name: FD_ENABLE_RL, value: "1" }
            - { name: LOCKSTEP_DEVICE, value: cuda }
            - { name: LOCKSTEP_DRAIN_SECONDS, value: "60" }
            - { name: LOCKSTEP_API_KEY_FILE, value: /etc/lockstep/api-key }
            - { name: LOCKSTEP_ADMIN_KEY_FILE, value: /etc/lockstep/admin-key }
            - { name: LOCKSTEP_TENSOR_PARALLEL_SIZE, value: "8" }
            - { name: LOCKSTEP_EXPERT_PARALLEL_SIZE, value: "16" }
            - { name: LOCKSTEP_NNODES, value: "2" }
            - { name: LOCKSTEP_MASTER_ADDR, value: lockstep-ranks-0.lockstep-ranks }
            - name: LOCKSTEP_NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: http, containerPort: 8080 }
          resources:
            requests: { cpu: "16", memory: 64Gi }
            limits: { nvidia.com/gpu: 8 } # add the cluster's RDMA resource here
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: model, mountPath: /model, readOnly: true }
            - { name: api-key, mountPath: /etc/lockstep, readOnly: true }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: model
          persistentVolumeClaim: { claimName: lockstep-model, readOnly: true }
        - name: api-key
          secret: { secretName: lockstep-api-key, defaultMode: 0440 }
        - name: shm # NCCL needs more than the default 64 MB
          emptyDir: { medium: Memory }
