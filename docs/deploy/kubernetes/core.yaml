# No core is ready until all three have met. So their names must resolve before
# they are ready, and their pods must start together.
apiVersion: v1
kind: Service
metadata:
  name: doyen-core
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: doyen-core}
  ports:
    - {name: grpc, port: 7400}
    - {name: raft, port: 7401}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: doyen-core
spec:
  serviceName: doyen-core
  replicas: 3
  podManagementPolicy: Parallel
  minReadySeconds: 5
  selector:
    matchLabels: {app: doyen-core}
  template:
    metadata:
      labels: {app: doyen-core}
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
            matchLabels: {app: doyen-core}
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: doyen-core}
      volumes:
        - name: certs
          secret: {secretName: doyen-core, defaultMode: 0440}
      containers:
        - name: core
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
          command:
            - doyen-core
            - --name=$(POD)
            - --certs=/certs
            - --data=/data/core
            - --listen=0.0.0.0:7400
            - --advertise-listen=$(POD).doyen-core
            - --raft=0.0.0.0:7401
            - --advertise-raft=$(POD).doyen-core
            - --metrics=0.0.0.0:7402
            - --peers=doyen-core-0.doyen-core:7400,doyen-core-1.doyen-core:7400,doyen-core-2.doyen-core:7400
          ports:
            - {name: grpc, containerPort: 7400}
            - {name: raft, containerPort: 7401}
            - {name: metrics, containerPort: 7402}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          volumeMounts:
            - {name: certs, mountPath: /certs, readOnly: true}
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: doyen-core
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: doyen-core}
---
# Only edges and cores may call a core. Metrics stay open, for any scraper.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: doyen-core
spec:
  podSelector:
    matchLabels: {app: doyen-core}
  ingress:
    - from: [{podSelector: {matchLabels: {app: doyen-core}}}]
      ports: [{port: grpc}, {port: raft}]
    - from: [{podSelector: {matchLabels: {app: doyen-edge}}}]
      ports: [{port: grpc}]
    - ports: [{port: metrics}]
