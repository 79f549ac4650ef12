apiVersion: v1
kind: ServiceAccount
metadata: {name: aenv-scheduler, namespace: agentenv}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: aenv-scheduler, namespace: agentenv}
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: aenv-scheduler, namespace: agentenv}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: aenv-scheduler}
subjects:
  - {kind: ServiceAccount, name: aenv-scheduler, namespace: agentenv}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: aenv-scheduler, namespace: agentenv}
spec:
  replicas: 2
  selector:
    matchLabels: {app: aenv-scheduler}
  template:
    metadata:
      labels: {app: aenv-scheduler}
    spec:
      serviceAccountName: aenv-scheduler
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: aenv-scheduler}
      containers:
        - name: scheduler
          image: agentenv
          imagePullPolicy: IfNotPresent
          args: [scheduler]
          env:
            - name: AENV_CLUSTER_SECRET
              valueFrom:
                secretKeyRef: {name: aenv, key: cluster-secret}
          ports:
            - {name: grpc, containerPort: 9090}
          # It listens only once it has reached etcd and discovery. Kubernetes' gRPC probe speaks no TLS.
          startupProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            tcpSocket: {port: grpc}
          livenessProbe:
            tcpSocket: {port: grpc}
          resources:
            requests: {cpu: "1", memory: 256Mi}
          securityContext:
            runAsUser: 65534
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/aenv}
      volumes:
        - name: config
          configMap: {name: aenv}
---
apiVersion: v1
kind: Service
metadata: {name: aenv-scheduler, namespace: agentenv}
spec:
  selector: {app: aenv-scheduler}
  ports:
    - {name: grpc, port: 9090}
---
# With no scheduler for a lease's length, every guest is stopped.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: aenv-scheduler, namespace: agentenv}
spec:
  minAvailable: 1
  selector:
    matchLabels: {app: aenv-scheduler}
