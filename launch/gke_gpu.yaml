# Trains on two Spot nodes of eight H100s. Fill in IMAGE and BUCKET; see docs/launching.md.
# The number of nodes is in completions, parallelism, wait-for-all and --num-processes.
apiVersion: v1
kind: ServiceAccount
metadata: {name: gatework}
---
# Gives each Pod a name that the others can resolve.
apiVersion: v1
kind: Service
metadata: {name: gatework}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {job-name: gatework}
---
apiVersion: batch/v1
kind: Job
metadata: {name: gatework}
spec:
  completionMode: Indexed
  completions: 2  # One Pod for each node. It drives all GPUs there.
  parallelism: 2
  backoffLimit: 20  # A Pod also fails if its peer is preempted before they can save.
  podFailurePolicy:
    rules:
      - action: Ignore  # Preempted or drained: its replacement resumes.
        onPodConditions: [{type: DisruptionTarget}]
      - action: Ignore  # Saved and stopped, along with a preempted Pod.
        onExitCodes: {containerName: gatework, operator: In, values: [143]}
      - action: FailJob  # A mistake, which a restart would repeat.
        onExitCodes: {containerName: gatework, operator: In, values: [2]}
  template:
    metadata:
      annotations: {gke-gcsfuse/volumes: "true"}
    spec:
      serviceAccountName: gatework
      subdomain: gatework
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
      nodeSelector:
        cloud.google.com/gke-accelerator: nvidia-h100-80gb
        cloud.google.com/gke-spot: "true"
      initContainers:
        # A preempted node may take longer to come back than JAX would wait for it.
        - name: wait-for-all
          image: IMAGE
          command:
            - sh
            - -c
            - for n in 0 1; do until getent hosts gatework-$n.gatework; do sleep 5; done; done
      containers:
        - name: gatework
          image: IMAGE
          env:
            - name: INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          args:  # Try check first, in place of train and without the --config flags.
            - train
            - --distributed
            # JAX could find these out, but only with jax[k8s] and the right to list Pods.
            - --coordinator-address=gatework-0.gatework:8476
            - --num-processes=2
            - --process-id=$(INDEX)
            - --config=vmoe/s32_imagenet
            - --workdir=gs://BUCKET/run1
            - --config.data.tfds_dir=/bucket/tfds
          ports: [{containerPort: 8476}]
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: bucket, mountPath: /bucket, readOnly: true}
            - {name: shm, mountPath: /dev/shm}  # For NCCL and train.workers.
      volumes:
        - name: bucket
          csi:
            driver: gcsfuse.csi.storage.gke.io
            readOnly: true
            volumeAttributes: {bucketName: BUCKET, mountOptions: implicit-dirs}
        - name: shm
          emptyDir: {medium: Memory}
