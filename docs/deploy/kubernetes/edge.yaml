# What applications call.
apiVersion: v1
kind: Service
metadata:
  name: doyen
spec:
  selector: {app: doyen-edge}
  ports:
    - {name: grpc, port: 7420}
    - {name: https, port: 7421}
---
# The seeds. An edge is not ready until it has joined, so this lists the unready too.
apiVersion: v1
kind: Service
metadata:
  name: doyen-seeds
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: doyen-edge}
  ports:
    - {name: gossip-tcp, port: 7410}
    - {name: gossip-udp, port: 7410, protocol: UDP}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: doyen-edge
spec:
  replicas: 3
  minReadySeconds: 5
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: doyen-edge}
  template:
    metadata:
      labels: {app: doyen-edge}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # They would add DOYEN_ variables.
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      # Unlike anti-affinity, this leaves no pod pending where nodes are few.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          labelSelector:
            matchLabels: {app: doyen-edge}
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: doyen-edge}
      volumes:
        - name: certs
          projected:
            defaultMode: 0440
            sources:
              - secret: {name: doyen-edge}
              # For gossip.keys, if an issuer such as cert-manager writes doyen-edge.
              - secret: {name: doyen-gossip, optional: true}
      containers:
        - name: edge
          image: doyen:latest # Name the image that you built and pushed.
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 12
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          command:
            - doyen-edge
            - --name=$(POD)
            - --certs=/certs
            - --listen=0.0.0.0:7420
            - --advertise-listen=$(POD_IP)
            - --gossip=0.0.0.0:7410
            - --advertise-gossip=$(POD_IP)
            - --http=0.0.0.0:7421
            - --advertise-http=$(POD_IP)
            - --metrics=0.0.0.0:7422
            - --join=doyen-seeds:7410
            - --core=doyen-core-0.doyen-core:7400,doyen-core-1.doyen-core:7400,doyen-core-2.doyen-core:7400
          ports:
            - {name: gossip-tcp, containerPort: 7410}
            - {name: gossip-udp, containerPort: 7410, protocol: UDP}
            - {name: grpc, containerPort: 7420}
            - {name: https, containerPort: 7421}
            - {name: metrics, containerPort: 7422}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
          volumeMounts:
            - {name: certs, mountPath: /certs, readOnly: true}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: doyen-edge
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: doyen-edge}
