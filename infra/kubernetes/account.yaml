apiVersion: v1
kind: Namespace
metadata:
  name: batchmill
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: batchmill
  annotations:
    # A role with infra/iam-policy.json.
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/batchmill
automountServiceAccountToken: false
