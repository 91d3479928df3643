// Data analysis that returns a chart.
//   eval "$(npx offshoot env)" && npx tsx examples/chart.ts chart.png
import { writeFile } from 'node:fs/promises';
import { Offshoot } from '@offshoot/sdk';

const SALES = `month,region,units
1,north,120
1,south,80
2,north,150
2,south,95
3,north,170
3,south,160
`;
const ANALYSIS = `
import pandas as pd
import matplotlib.pyplot as plt

sales = pd.read_csv("sales.csv")
sales.pivot(index="month", columns="region", values="units").plot(title="Units sold")
plt.show()
sales.groupby("region").units.sum().to_dict()
`;
const target = process.argv[2] ?? 'chart.png';

await using offshoot = await Offshoot.connect();
await using sandbox = await offshoot.sandbox.create({ template: 'interpreter' });

await sandbox.writeFile('sales.csv', SALES);
const { text, results, error } = await sandbox.runCode(ANALYSIS);
const chart = results.find(({ png }) => png)?.png;
if (!chart) throw new Error(error?.traceback ?? 'the code drew no chart');

await writeFile(target, chart);
console.log(`Units by region: ${text}. The chart is in ${target}.`);
