apiVersion: apps/v1
kind: Deployment
metadata: {name: aenv-gateway, namespace: agentenv}
spec:
  replicas: 2
  selector:
    matchLabels: {app: aenv-gateway}
  template:
    metadata:
      labels: {app: aenv-gateway}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: gateway
          image: agentenv
          imagePullPolicy: IfNotPresent
          args: [gateway]
          env:
            - name: AENV_CLUSTER_SECRET
              valueFrom:
                secretKeyRef: {name: aenv, key: cluster-secret}
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
          livenessProbe:
            tcpSocket: {port: http}
            initialDelaySeconds: 10
          lifecycle:
            preStop:  # Until the Service has stopped sending it clients, and short requests have ended.
              exec: {command: [sleep, "20"]}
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
metadata: {name: aenv, namespace: agentenv}
spec:
  selector: {app: aenv-gateway}
  ports:
    - {name: http, port: 8080}
