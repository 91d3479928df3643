npm install --global @earendil-works/pi-coding-agent@1.11.0
