# The API and the dashboard. They keep no state, so any replica answers any request. First:
#   kubectl -n batchmill create secret generic batchmill-api --from-literal=key=$(openssl rand -hex 16)
# An Ingress in front must add TLS, and neither limit nor buffer request bodies.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: server
spec:
  replicas: 2
  selector:
    matchLabels: {app: batchmill-server}
  template:
    metadata:
      labels: {app: batchmill-server}
    spec:
      serviceAccountName: batchmill
      securityContext: {runAsNonRoot: true}
      containers:
        - name: server
          image: batchmill-cpu
          args:
            - serve
            - --host=0.0.0.0
            - --port=8000
            - --alias=gpt-4o-mini=HuggingFaceTB/SmolLM2-135M-Instruct
          ports: [{name: http, containerPort: 8000}]
          envFrom:
            - configMapRef: {name: batchmill-settings}
            - secretRef: {name: batchmill-keys, optional: true}
          env:
            - name: BATCHMILL_API_KEY
              valueFrom:
                secretKeyRef: {name: batchmill-api, key: key}
          # Not /health: without Redis, every replica can still report and download.
          readinessProbe:
            httpGet: {path: /healthz, port: http}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            initialDelaySeconds: 30
            timeoutSeconds: 10
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
---
apiVersion: v1
kind: Service
metadata:
  name: server
spec:
  selector: {app: batchmill-server}
  ports: [{name: http, port: 80, targetPort: http}]
