# mcpwarden beside an agent, in one pod. docs/packages.md says how to build its image and how to attach to it.
apiVersion: v1
kind: ConfigMap
metadata:
  name: mcpwarden
data:
  config.toml: |
    # Only the containers of this pod can reach its loopback address.
    [gateway]
    listen = "127.0.0.1:7433"

    [servers.time]
    command = "uvx"
    args = ["mcp-server-time"]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: agents
spec:
  replicas: 1
  selector:
    matchLabels:
      app: agents
  template:
    metadata:
      labels:
        app: agents
      annotations:
        # This lets `kubectl exec deploy/agents -- mcpwarden` find its container.
        kubectl.kubernetes.io/default-container: mcpwarden
    spec:
      securityContext:
        fsGroup: 7433
      containers:
        - name: mcpwarden
          # No registry has this image. Build it, push it to yours, and name it here.
          image: localhost/mcpwarden:latest
          imagePullPolicy: IfNotPresent
          resources:
            limits:
              # The fleet's default budget is a quarter of this.
              memory: 4Gi
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          # The kubelet cannot reach the pod's loopback, so these ask on the control socket. They pass while a
          # server is failing, since a restart of the container would take the good servers down with it.
          startupProbe:
            exec:
              command: [mcpwarden, status]
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 30
          readinessProbe:
            exec:
              command: [mcpwarden, status]
            periodSeconds: 10
            timeoutSeconds: 10
          livenessProbe:
            exec:
              command: [mcpwarden, status]
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - name: config
              mountPath: /etc/mcpwarden
              readOnly: true
            - name: state
              mountPath: /var/lib/mcpwarden
        - name: agent
          # Put your agent here. It finds every server at MCP_URL.
          image: localhost/mcpwarden:latest
          imagePullPolicy: IfNotPresent
          command: [sleep, infinity]
          env:
            - name: MCP_URL
              value: http://127.0.0.1:7433/mcp?agent=example
      volumes:
        - name: config
          configMap:
            name: mcpwarden
        # History and holds outlive the container but not the pod. Use a PersistentVolumeClaim to keep them.
        - name: state
          emptyDir: {}
