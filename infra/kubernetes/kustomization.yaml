# kubectl apply -k infra/kubernetes     (needs KEDA 2 in the cluster)
# Set the images, the store and the models here, and the IAM role in account.yaml.
# Keys (HF_TOKEN, BATCHMILL_WEBHOOK_URL and _SECRET, AWS_*) go in the optional Secret
# batchmill-keys. The server needs its own, which server.yaml describes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: batchmill

resources:
  - account.yaml
  - redis.yaml
  - server.yaml
  - tick.yaml
  - workers.yaml

images:
  - {name: batchmill-cpu, newName: registry.example.com/batchmill, newTag: cpu}
  - {name: batchmill-cuda, newName: registry.example.com/batchmill, newTag: cuda}

configMapGenerator:
  - name: batchmill-settings
    options: {disableNameSuffixHash: true} # kustomize cannot rename it within a ScaledJob
    literals:
      - BATCHMILL_STORE=s3://my-bucket/my-team/store
      - BATCHMILL_REDIS=redis://redis:6379/0
      - BATCHMILL_MODELS=HuggingFaceTB/*,s3://my-bucket/my-team/models/*
      - AWS_DEFAULT_REGION=us-east-1
      # - BATCHMILL_KEEP=30d
      # - BATCHMILL_CACHE_GB=30
      # - BATCHMILL_WEBHOOK_FORMAT=slack
      # - BATCHMILL_PUBLIC_URL=https://batchmill.example.com
