# Trains on a 4x4 slice of Spot v5e, which is four VMs. Fill in IMAGE and BUCKET; see
# docs/launching.md. For v6e, the accelerator is tpu-v6e-slice.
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
  completions: 4  # One Pod for each VM.
  parallelism: 4
  backoffLimit: 12  # A crash ends all four Pods, so this allows three.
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
        cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice
        cloud.google.com/gke-tpu-topology: 4x4
        cloud.google.com/gke-spot: "true"
      containers:
        - name: gatework
          image: IMAGE
          args:  # Try first: [check, --distributed, "--workdir=gs://BUCKET/check"]
            - train
            - --distributed
            - --config=vmoe/s32_imagenet
            - --workdir=gs://BUCKET/run1
            - --config.data.tfds_dir=/bucket/tfds
          ports: [{containerPort: 8471}]
          resources:
            requests: {google.com/tpu: 4}
            limits: {google.com/tpu: 4}
          volumeMounts:
            - {name: bucket, mountPath: /bucket, readOnly: true}
            - {name: shm, mountPath: /dev/shm}  # For train.workers.
      volumes:
        - name: bucket
          csi:
            driver: gcsfuse.csi.storage.gke.io
            readOnly: true
            volumeAttributes: {bucketName: BUCKET, mountOptions: implicit-dirs}
        - name: shm
          emptyDir: {medium: Memory}
