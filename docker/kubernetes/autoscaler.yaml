apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: sparse8
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: sparse8}
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
