# One fleet, for the queue "default". For other hardware, copy this with another queue's name.
# A ScaledJob never scales a busy pod down: each worker leaves by itself when it is idle.
# The nodes need NVIDIA's driver in version 580 or later.
apiVersion: keda.sh/v1alpha1
kind: ScaledJob
metadata:
  name: workers-default
spec:
  minReplicaCount: 0
  maxReplicaCount: 16
  pollingInterval: 10
  successfulJobsHistoryLimit: 1
  rollout: {strategy: gradual} # an edit leaves running workers alone
  scalingStrategy:
    strategy: default # new workers = the sum of the triggers, less the running ones
    multipleScalersCalculation: sum
  triggers:
    - name: free-shards
      type: redis
      metadata:
        address: redis.batchmill.svc:6379
        listName: "batchmill:queue:default"
        listLength: "1"
    - name: busy-workers
      type: redis
      metadata:
        address: redis.batchmill.svc:6379
        listName: "batchmill:busy:default"
        listLength: "1"
    - name: inbox
      type: redis
      metadata:
        address: redis.batchmill.svc:6379
        listName: "batchmill:inbox"
        listLength: "10"
  jobTargetRef:
    backoffLimit: 0
    template:
      metadata:
        labels: {app: batchmill-worker}
        annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9400"}
      spec:
        serviceAccountName: batchmill
        restartPolicy: Never
        terminationGracePeriodSeconds: 15
        securityContext: {runAsNonRoot: true}
        tolerations:
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
        containers:
          - name: worker
            image: batchmill-cuda
            args:
              - worker
              - --queue=default
              - --device=cuda
              - --no-fallback
              - --exit-when-idle=60
              - --metrics-host=0.0.0.0
              - --metrics-port=9400
            ports: [{name: metrics, containerPort: 9400}]
            envFrom:
              - configMapRef: {name: batchmill-settings}
              - secretRef: {name: batchmill-keys, optional: true}
            env:
              # The kubelet evicts pods when less than 15% of the node's disk is free.
              - {name: BATCHMILL_MIN_FREE_PERCENT, value: "17"}
            volumeMounts:
              - {name: cache, mountPath: /home/batchmill/.cache}
              - {name: shm, mountPath: /dev/shm}
            resources:
              # Make ephemeral-storage fit all of a worker's models, or set BATCHMILL_CACHE_GB.
              requests: {cpu: "4", memory: 16Gi, ephemeral-storage: 40Gi}
              limits: {memory: 32Gi, nvidia.com/gpu: 1}
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
        volumes:
          # Models and compiled kernels. To keep them between pods, use a ReadWriteMany claim that
          # user 10001 may write, and remove ephemeral-storage and BATCHMILL_MIN_FREE_PERCENT.
          - {name: cache, emptyDir: {}}
          # A container's usual 64 MB is too little for NCCL, which --tensor-parallel uses.
          - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
