npm install --global opencode-ai@1.19.5
