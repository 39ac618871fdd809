# An application whose pod has an edge as its witness, beside the cluster in kubernetes/.
# It needs a Secret named app-certs, from `doyen certs issue`, and nodes with Linux 6.5.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  replicas: 2
  selector:
    matchLabels: {app: app}
  template:
    metadata:
      labels: {app: app}
    spec:
      enableServiceLinks: false # They would add DOYEN_ variables.
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532 # Every container gets this group, which may connect to the socket.
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - name: socket
          emptyDir: {}
        - name: edge-certs
          projected:
            defaultMode: 0440
            sources:
              - secret: {name: doyen-edge}
              - secret: {name: doyen-gossip, optional: true}
        - name: app-certs
          secret: {secretName: app-certs, defaultMode: 0440}
      initContainers:
        - name: edge
          image: doyen:latest # Name the image that you built and pushed.
          restartPolicy: Always # A sidecar: it starts before the application, and stops after it.
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          command:
            - doyen-edge
            - --name=$(POD)
            - --certs=/certs
            - --socket=/run/doyen/edge.sock
            - --no-lead
            - --listen=$(POD_IP):7420
            - --gossip=$(POD_IP):7410
            - --join=doyen-seeds:7410
            - --core=doyen-core-0.doyen-core:7400,doyen-core-1.doyen-core:7400,doyen-core-2.doyen-core:7400
          volumeMounts:
            - {name: socket, mountPath: /run/doyen}
            - {name: edge-certs, mountPath: /certs, readOnly: true}
      containers:
        - name: app
          image: app:latest
          env:
            # The application passes these to client.Config, as Witness, Gateways and Certs.
            - {name: WITNESS, value: "unix:///run/doyen/edge.sock"}
            - {name: GATEWAYS, value: "unix:///run/doyen/edge.sock,doyen:7420"}
            - {name: CERTS, value: /certs}
          volumeMounts:
            - {name: socket, mountPath: /run/doyen}
            - {name: app-certs, mountPath: /certs, readOnly: true}
