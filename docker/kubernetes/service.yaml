apiVersion: v1
kind: Service
metadata:
  name: sparse8
spec:
  selector: {app: sparse8}
  ports:
    - {name: http, port: 8000, targetPort: http}
