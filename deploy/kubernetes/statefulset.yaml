# Two Artemis nodes, each with an agent beside it. For a StatefulSet of your own, take the
# container brokerscope, its volume claim, fsGroup and the broker's preStop.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: artemis
spec:
  serviceName: artemis
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: artemis }
  template:
    metadata:
      labels: { app.kubernetes.io/name: artemis }
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        fsGroup: 1001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: artemis
          image: apache/activemq-artemis:2.40.0
          # The image reads these only when the volume is empty.
          env:
            - name: POD_NAME
              valueFrom: { fieldRef: { fieldPath: metadata.name } }
            - name: ARTEMIS_USER
              valueFrom: { secretKeyRef: { name: brokerscope, key: broker-user } }
            - name: ARTEMIS_PASSWORD
              valueFrom: { secretKeyRef: { name: brokerscope, key: broker-password } }
            - name: EXTRA_ARGS
              value: >-
                --no-web --nio --no-autotune --java-memory 1G --name $(POD_NAME) --host $(POD_NAME).artemis
                --clustered --cluster-user cluster --cluster-password $(ARTEMIS_PASSWORD)
                --static-cluster tcp://artemis-0.artemis:61616,tcp://artemis-1.artemis:61616
          ports:
            - { name: messaging, containerPort: 61616 }
          # Restarts a broker that could not bind because its name was not yet in the DNS.
          startupProbe:
            tcpSocket: { port: messaging }
            failureThreshold: 30
          readinessProbe:
            tcpSocket: { port: messaging }
          lifecycle:
            # Both containers are stopped at once, and the agent needs the broker to remove its tap.
            preStop:
              sleep: { seconds: 10 }
          resources:
            requests: { cpu: 500m, memory: 1536Mi }
            limits: { memory: 1536Mi }
          securityContext:
            runAsUser: 1001
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: artemis, mountPath: /var/lib/artemis-instance }

        # Not an init container that keeps running: that would be stopped after the broker.
        - name: brokerscope
          image: brokerscope
          env:
            - name: POD_NAME
              valueFrom: { fieldRef: { fieldPath: metadata.name } }
            - name: POD_IP
              valueFrom: { fieldRef: { fieldPath: status.podIP } }
            - name: BROKERSCOPE_AGENT_NAME
              value: $(POD_NAME)
            - name: BROKERSCOPE_AGENT_MAX_DATABASE_SIZE
              value: 1GiB
            # A clustered broker listens on the pod's address, and not on loopback.
            - name: BROKERSCOPE_BROKER_URLS
              value: tcp://$(POD_IP):61616
            # To see every request, use ../kubernetes-wire, or set this to tap.
            - name: BROKERSCOPE_BROKER_CAPTURE
              value: sample
            - name: BROKERSCOPE_CLUSTER_BIND
              value: $(POD_IP):7946
            - name: BROKERSCOPE_CLUSTER_JOIN
              value: brokerscope-cluster
            # Such as http://tempo:4318 and https://grafana.example.com. Empty means none.
            - name: BROKERSCOPE_OTLP_ENDPOINT
              value: ""
            - name: BROKERSCOPE_CONSOLE_GRAFANA_URL
              value: ""
            - name: BROKERSCOPE_BROKER_USER
              valueFrom: { secretKeyRef: { name: brokerscope, key: broker-user } }
            - name: BROKERSCOPE_BROKER_PASSWORD
              valueFrom: { secretKeyRef: { name: brokerscope, key: broker-password } }
            - name: BROKERSCOPE_CLUSTER_SECRET
              valueFrom: { secretKeyRef: { name: brokerscope, key: cluster-secret } }
            - name: BROKERSCOPE_TOKEN
              valueFrom: { secretKeyRef: { name: brokerscope, key: token } }
            - name: BROKERSCOPE_ADMIN_TOKEN
              valueFrom: { secretKeyRef: { name: brokerscope, key: admin-token } }
          ports:
            - { name: brokerscope, containerPort: 7420 }
            - { name: gossip, containerPort: 7946, protocol: UDP }
            - { name: link, containerPort: 7946 }
          # The agent checks its whole database before it listens.
          startupProbe:
            httpGet: { path: /healthz, port: brokerscope }
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: { path: /healthz, port: brokerscope }
            timeoutSeconds: 5
            failureThreshold: 6
          # Slow to fail, since an unready agent takes its broker out of service.
          readinessProbe:
            httpGet: { path: /readyz, port: brokerscope }
            timeoutSeconds: 5
            failureThreshold: 12
          # docs/deployment.md derives these from measurements.
          resources:
            requests: { cpu: 100m, memory: 96Mi }
            limits: { cpu: "1", memory: 256Mi }
          securityContext:
            runAsUser: 65532
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: brokerscope, mountPath: /data }
  volumeClaimTemplates:
    - metadata: { name: artemis }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 10Gi } }
    - metadata: { name: brokerscope }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 2Gi } }
