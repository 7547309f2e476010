apiVersion: v1
kind: Service
metadata:
  name: sparse8
spec:
  selector: {app: sparse8}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
