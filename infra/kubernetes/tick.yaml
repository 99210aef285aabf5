# With no workers running, this is what notices work and refills the queue.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: tick
spec:
  schedule: "* * * * *"
  concurrencyPolicy: Allow # one may be busy with a large input or assembly
  startingDeadlineSeconds: 50
  successfulJobsHistoryLimit: 1
  jobTemplate:
    spec:
      backoffLimit: 0
      template:
        metadata:
          labels: {app: batchmill-tick}
        spec:
          serviceAccountName: batchmill
          restartPolicy: Never
          securityContext: {runAsNonRoot: true}
          containers:
            - name: tick
              image: batchmill-cpu
              args: [tick]
              envFrom:
                - configMapRef: {name: batchmill-settings}
                - secretRef: {name: batchmill-keys, optional: true}
              resources:
                requests: {cpu: 250m, memory: 256Mi}
                limits: {memory: 1Gi}
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
