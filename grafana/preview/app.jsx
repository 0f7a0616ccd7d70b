// Draws a dashboard from query results, with Grafana's own components, transformations and field overrides.
// Grafana publishes no state timeline or heatmap component, so those two are plain stand-ins.
import React from 'react';
import { createRoot } from 'react-dom/client';
import { lastValueFrom } from 'rxjs';

// Bundled from the packages' ES modules, the table's scrollbar fails to load.
const data = require('@grafana/data');
const { BarGauge, BigValue, GlobalStyles, PanelChrome, Table, TimeSeries } = require('@grafana/ui');

const { board, results, start, end, step, width } = window.INPUT;
const theme = data.createTheme();
const [from, to] = [start, end].map((seconds) => data.dateTime(seconds * 1000));
const replaceVariables = (text) => text;

data.standardTransformersRegistry.setInit(() =>
  ['merge', 'organize'].map((id) => ({ id, name: id, transformation: Object.values(data.standardTransformers).find((one) => one.id === id) }))
);
const setting = (id) => ({ id, name: id, path: id.replace('custom.', ''), isCustom: id.startsWith('custom.'), process: (value) => value, shouldApply: () => true });

function fieldSettings({ defaults, overrides }) {
  const { custom = {}, ...standard } = defaults;
  const ids = [...Object.keys(standard), ...Object.keys(custom).map((key) => `custom.${key}`), ...overrides.flatMap((one) => one.properties.map(({ id }) => id))];
  return new data.FieldConfigOptionsRegistry(() => [...new Set(ids)].map(setting));
}

// The frames that the Prometheus data source would give.
function frames(target, series, queries) {
  if (target.format === 'table') {
    const labels = [...new Set(series.flatMap(({ metric }) => Object.keys(metric)))];
    return [data.createDataFrame({ refId: target.refId, fields: [
      { name: 'Time', type: 'time', values: series.map(() => end * 1000) },
      ...labels.map((name) => ({ name, type: 'string', values: series.map(({ metric }) => metric[name] ?? '') })),
      { name: queries > 1 ? `Value #${target.refId}` : 'Value', type: 'number', values: series.map(({ value }) => +value[1]) },
    ] })];
  }
  return series.map(({ metric, value, values = [value] }) => data.createDataFrame({ refId: target.refId, fields: [
    { name: 'Time', type: 'time', config: { interval: step * 1000 }, values: values.map(([at]) => at * 1000) },
    { name: 'Value', type: 'number', values: values.map(([, number]) => +number), config: { displayNameFromDS: data.renderLegendFormat(target.legendFormat, metric) } },
  ] }));
}

async function prepare(panel) {
  const raw = panel.targets.flatMap((target, index) => frames(target, results[panel.title][index], panel.targets.length));
  const transformed = await lastValueFrom(data.transformDataFrame(panel.transformations ?? [], raw));
  const { fieldConfig } = panel;
  return data.applyFieldOverrides({ data: transformed, fieldConfig, fieldConfigRegistry: fieldSettings(fieldConfig), replaceVariables, theme, timeZone: 'utc' });
}

const reduced = (panel, frames) => data.getFieldDisplayValues({ data: frames, reduceOptions: panel.options.reduceOptions, fieldConfig: panel.fieldConfig, replaceVariables, theme });

function Bands({ rows, width, height }) {
  const x = (at) => 70 + ((at / 1000 - start) / (end - start)) * (width - 70);
  const pitch = height / rows.length;
  const cellsOfALabel = Math.ceil((90 / (width - 70)) * ((end - start) / step));
  return <svg width={width} height={height} fontSize="12">{rows.map(({ name, cells }, row) => <g key={name} transform={`translate(0 ${row * pitch})`}>
    <text y={pitch * 0.6} fill={theme.colors.text.primary}>{name}</text>
    {cells.map(({ at, color }) => <rect key={at} x={x(at)} width={x(at + step * 1000) - x(at) + 1} height={pitch * 0.9} fill={color} />)}
    {cells.filter((cell, i) => cell.text !== cells[i - 1]?.text && cells.slice(i, i + cellsOfALabel).every(({ text }) => text === cell.text)).map(({ at, text, color }) =>
      <text key={at} x={x(at) + 4} y={pitch * 0.65} fill={theme.colors.getContrastText(color, 3)}>{text}</text>)}
  </g>)}</svg>;
}

const DRAW = {
  stat: (panel, frames, { width, height }) => reduced(panel, frames).map(({ display }, key, all) =>
    <BigValue key={key} {...panel.options} value={display} theme={theme} count={all.length} width={width} height={height / all.length} />),
  bargauge: (panel, frames, { width }) => reduced(panel, frames).map(({ display, field, view }, key, all) =>
    <BarGauge key={key} {...panel.options} valueDisplayMode={panel.options.valueMode} alignmentFactors={data.getDisplayValueAlignmentFactors(all)}
      value={display} field={field} display={view?.getFieldDisplayProcessor(1)} theme={theme} width={width} height={panel.options.maxVizHeight} />),
  table: (panel, [frame], size) => <Table {...size} data={frame} cellHeight={panel.options.cellHeight} initialSortBy={panel.options.sortBy} />,
  timeseries: (panel, frames, size) => <TimeSeries {...size} frames={frames} timeRange={{ from, to, raw: { from, to } }} timeZone="utc" legend={panel.options.legend} />,
  'state-timeline': (panel, frames, size) => <Bands {...size} rows={frames.map(({ fields: [time, state] }) => ({
    name: state.config.displayNameFromDS, cells: state.values.map((code, i) => ({ at: time.values[i], ...state.display(code) })),
  }))} />,
  heatmap: (panel, frames, size) => {
    const bound = ({ fields }) => Number(fields[1].config.displayNameFromDS.replace('+Inf', 'Infinity'));
    const sorted = frames.toSorted((a, b) => bound(b) - bound(a));
    const most = Math.max(...sorted[0].fields[1].values);
    return <Bands {...size} rows={sorted.map((frame, row) => ({
      name: data.formattedValueToString(data.getValueFormat(panel.options.yAxis.unit)(bound(frame))),
      cells: frame.fields[1].values.map((count, i) => ({
        at: frame.fields[0].values[i], color: `rgb(253 231 37 / ${(count - (sorted[row + 1]?.fields[1].values[i] ?? 0)) / most})`,
      })),
    }))} />;
  },
};

function Placed({ panel, frames }) {
  const { x, y, w, h } = panel.gridPos;
  const column = (width - 8) / 24;
  const empty = panel.type !== 'stat' && !frames?.some((frame) => frame.length);
  return <div style={{ position: 'absolute', left: 8 + x * column, top: 8 + y * 38 }}>
    {panel.type === 'row' ? <h5>{panel.title}</h5> : <PanelChrome title={panel.title} width={w * column - 8} height={h * 38 - 8}>
      {(width, height) => (empty ? panel.fieldConfig.defaults.noValue : DRAW[panel.type](panel, frames, { width, height }))}
    </PanelChrome>}
  </div>;
}

Promise.all(board.panels.map((panel) => (panel.type === 'row' ? undefined : prepare(panel)))).then((prepared) =>
  createRoot(document.getElementById('page')).render(<data.ThemeContext.Provider value={theme}>
    <GlobalStyles />
    {board.panels.map((panel, index) => <Placed key={panel.id} panel={panel} frames={prepared[index]} />)}
  </data.ThemeContext.Provider>)
);
