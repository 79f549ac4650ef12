apiVersion: apps/v1
kind: DaemonSet
metadata: {name: aenv-node, namespace: agentenv}
spec:
  selector:
    matchLabels: {app: aenv-node}
  template:
    metadata:
      labels: {app: aenv-node}
    spec:
      nodeSelector: {agentenv/node: "true"}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 900  # VMs end with their Pod, so the drain must be over by then.
      containers:
        - name: node
          image: agentenv
          imagePullPolicy: IfNotPresent
          env:
            - name: AENV_NODE_ID  # As discovery names it.
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: AENV_CLUSTER_SECRET
              valueFrom:
                secretKeyRef: {name: aenv, key: cluster-secret}
            - name: AENV_API_KEY
              valueFrom:
                secretKeyRef: {name: aenv, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
            - {name: peers, containerPort: 7070}
          startupProbe:  # The fleet's first start builds the stock template.
            tcpSocket: {port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # Not /health, which also fails with no scheduler: a restart would end every VM.
          livenessProbe:
            tcpSocket: {port: http}
            failureThreshold: 6
          lifecycle:
            preStop:
              exec: {command: [aenv, drain]}
          securityContext: {privileged: true}
          volumeMounts:
            - {name: config, mountPath: /etc/aenv}
            - {name: secrets, mountPath: /run/secrets/aenv}
            - {name: home, mountPath: /var/lib/aenv}
      volumes:
        - name: config
          configMap: {name: aenv}
        - name: secrets
          secret: {secretName: aenv, defaultMode: 0400}
        - name: home
          hostPath: {path: /var/lib/aenv, type: DirectoryOrCreate}
---
# Schedulers find the nodes in its EndpointSlices.
apiVersion: v1
kind: Service
metadata: {name: aenv-nodes, namespace: agentenv}
spec:
  clusterIP: None
  selector: {app: aenv-node}
  ports:
    - {name: http, port: 8000}
---
# Add your metrics' scraper to this.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: aenv-node, namespace: agentenv}
spec:
  podSelector:
    matchLabels: {app: aenv-node}
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: app, operator: In, values: [aenv-gateway, aenv-node]}
