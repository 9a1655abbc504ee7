# Two pods with 8 GPUs each. This has run on Kubernetes 1.34, but without GPUs or PyTorch.
# The image needs PyTorch, your program and `pip install` of rsrun's wheel.
#
#   kubectl create secret generic train --from-literal=secret="$(head -c 32 /dev/urandom | base64)"
#   kubectl apply -f configs/kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  # Gives the first pod the name train-0.train as soon as it has an address.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # rsrun restarts the ranks by itself, but a kill for memory takes the whole pod. Its replacement joins the job again.
  backoffLimit: 6
  podFailurePolicy:
    rules:
      # Only a pod that was killed or stopped by SIGTERM is replaced. Any other code means that rsrun has given up,
      # because its restarts are used up or because it has waited 15 minutes for a pod.
      - action: FailJob
        onExitCodes: {containerName: train, operator: NotIn, values: [137, 143]}
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      # Longer than rsrun's --shutdown-timeout.
      terminationGracePeriodSeconds: 45
      containers:
        - name: train
          image: registry.example.com/train:latest
          command: [rsrun, --nnodes=2, --nproc-per-node=gpu, --master-addr=train-0.train, --max-restarts=3, train.py]
          env:
            - name: PET_NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            # Pods share nothing else by which to know each other.
            - name: RSRUN_SECRET
              valueFrom:
                secretKeyRef: {name: train, key: secret}
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # DataLoader workers and NCCL need more than a container's 64 MiB.
        - name: shm
          emptyDir: {medium: Memory}
