apiVersion: apps/v1
kind: Deployment
metadata:
  name: sparse8
spec:
  # The autoscaler sets the number of replicas.
  selector:
    matchLabels: {app: sparse8}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app: sparse8}
    spec:
      # Or the Service's name would set SPARSE8_PORT=tcp://... in every pod.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 130
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: sparse8}
      containers:
        - name: sparse8
          image: sparse8:0.2.0
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
          envFrom:
            # SPARSE8_API_KEY, SPARSE8_STORE and the store's credentials.
            - secretRef: {name: sparse8}
          env:
            # Named here so that a pod cannot start on a store of its own by mistake.
            - name: SPARSE8_STORE
              valueFrom:
                secretKeyRef: {name: sparse8, key: SPARSE8_STORE}
            - {name: SPARSE8_GRPC_PORT, value: "8001"}
            # For a larger pod, raise these two with the CPU request.
            - {name: SPARSE8_WORKERS, value: "1"}
            - {name: SPARSE8_THREADS, value: "1"}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            # The server lowers its default limits to fit this.
            limits: {memory: 4Gi}
          startupProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 3
          lifecycle:
            # Keep serving until the Service has stopped sending requests here.
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
