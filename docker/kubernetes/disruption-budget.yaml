apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: sparse8
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: sparse8}
