# Two pods with 8 GPUs each, under Kubeflow Trainer 2. This file fits Trainer's schema, and pods with the variables that
# Trainer's source sets have run, but TRAINER ITSELF HAS NOT RUN IT.
# The image needs PyTorch, your program and `pip install` of rsrun's wheel.
#
#   kubectl create secret generic train --from-literal=secret="$(head -c 32 /dev/urandom | base64)"
#   kubectl apply -f configs/kubeflow.yaml
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: rsrun
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    # Sets PET_NNODES, PET_NPROC_PER_NODE, PET_NODE_RANK, PET_MASTER_ADDR and PET_MASTER_PORT, which rsrun reads.
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            # kubernetes.yaml gives the reasons for these settings.
            spec:
              backoffLimit: 6
              podFailurePolicy:
                rules:
                  - action: FailJob
                    onExitCodes: {containerName: node, operator: NotIn, values: [137, 143]}
              template:
                spec:
                  restartPolicy: Never
                  terminationGracePeriodSeconds: 45
                  containers:
                    # Trainer finds the container by this name.
                    - name: node
                      volumeMounts:
                        - {name: shm, mountPath: /dev/shm}
                  volumes:
                    - name: shm
                      emptyDir: {medium: Memory}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
spec:
  runtimeRef: {kind: TrainingRuntime, name: rsrun}
  trainer:
    image: registry.example.com/train:latest
    # Trainer runs this as it is, once in each pod. rsrun starts a rank for each GPU.
    command: [rsrun, --max-restarts=3, train.py]
    numNodes: 2
    resourcesPerNode:
      limits:
        nvidia.com/gpu: 8
    env:
      # Pods share nothing else by which to know each other.
      - name: RSRUN_SECRET
        valueFrom:
          secretKeyRef: {name: train, key: secret}
