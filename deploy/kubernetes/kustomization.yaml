# Fill in .env from .env.example, name your image below, then: kubectl apply -k .
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: agentfn

images:
  - name: agentfn
    newName: registry.example.com/agentfn
    newTag: 0.3.0

resources:
  - namespace.yaml
  - redis.yaml
  - api.yaml
  - worker.yaml
  - scaling.yaml # needs KEDA

# The Secret's name carries a hash of its content, so a change rolls the pods.
secretGenerator:
  - name: agentfn
    envs: [.env]

configurations:
  - secret-references.yaml

patches:
  - path: pod.yaml
    target:
      kind: Deployment
