import os

# These need the tools that scripts/test-deploy installs.
collect_ignore = [] if "STRICTSERVE_DEPLOY_TOOLS" in os.environ else ["test_images.py", "test_kubernetes.py"]
